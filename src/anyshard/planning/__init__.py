"""Decides which ranks run which part of a model: from the shares that a user gives, or by measuring the hosts."""
