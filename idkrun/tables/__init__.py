"""Reading tables from files and DataFrames into typed columns, and writing them as CSV."""
