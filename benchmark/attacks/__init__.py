"""Ways to get a concept out of an edited model. An attack is `attack(engine, cases, sources, *, options) -> images`."""
