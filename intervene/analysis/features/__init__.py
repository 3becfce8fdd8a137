"""Single neurons and features: their effects, and how well an autoencoder fits a model."""
