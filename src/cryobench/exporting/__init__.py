"""From a study to a folder that maps by itself: the choice of model, its scores and its card."""
