"""What a fit can answer: summaries, predictions, effects, checks and scores."""
