"""`Columns`: adds the entries of a corpus's columns to rows."""
