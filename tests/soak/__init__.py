"""`make soak`: random jobs that cross all features, each against a plain PyTorch loop."""
