"""What the loader and the streaming datasets share: closing, saved states and their checks."""
