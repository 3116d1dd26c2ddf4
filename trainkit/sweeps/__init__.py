"""`-m`: trials in processes of their own, ending in a ranked table."""
