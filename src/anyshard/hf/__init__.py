"""Every patch on transformers, and every use of its private interface. A new release of it is checked here."""
