"""Raw ids, and the table rows that they stand for."""
