"""Base classes for the iterators of the loader and the streaming datasets: closing, saved states and their checks."""
