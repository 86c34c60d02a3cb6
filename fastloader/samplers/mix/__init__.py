"""`Mix`, and the schedule by which its sources take turns."""
