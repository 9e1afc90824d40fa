"""HTML pages and terminal tables. Reports draw what they are given and compute nothing."""
