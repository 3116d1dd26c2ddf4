"""Dense modules that compute on a card while their weights or optimizer state stay in host memory."""
