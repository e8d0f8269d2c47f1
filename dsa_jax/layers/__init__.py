"""The parts that models are made of. Each is projections around a `State`."""
