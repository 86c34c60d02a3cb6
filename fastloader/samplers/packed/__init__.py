"""`Packed`, and the two ways in which it plans its rows."""
