"""Each recipe is data, a model, an objective and an evaluation, handed to the one loop."""
