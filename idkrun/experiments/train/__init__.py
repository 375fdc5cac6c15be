"""`idkrun train`: fits a staged model to a user's table, and estimates its performance on new rows."""
