"""From a file's bytes to rows of votes: files, then a table or records, then a layout."""
