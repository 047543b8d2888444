"""Scenarios and totals, which `simulate` and `forecast` share."""
