"""Random effects by groupings of the units, nested and crossed."""
