"""Running an unmodified LightningModule. Its classes are known by name, so nothing here imports Lightning."""
