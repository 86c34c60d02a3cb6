"""The machinery that all token samplers share: row numbers to pieces, and pieces to fields."""
