"""From a file in any format and layout to a table of strings with a row for each answer.

`files` opens the input, and `formats` parses it into the tables and records of `cells`. `tools` and
`layouts` reshape those, and `roles` picks the columns of the item, rater, label and text.
"""
