"""The benchmark as a Kubeflow pipeline: compiled, submitted, and checked from its pods."""
