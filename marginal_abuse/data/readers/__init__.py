"""From a file in any format and layout to a table of strings with a row for each answer.

`formats` parses a file into the tables and records of `cells`, and `tools` and `layouts` reshape
those. `files` opens the input and drives the parsers. `roles` then picks the columns of the item,
rater, label and text.
"""
