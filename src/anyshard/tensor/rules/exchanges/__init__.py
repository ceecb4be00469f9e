"""Kernels that exchange data among the ranks of one mesh axis, so that no rank needs a whole tensor."""
