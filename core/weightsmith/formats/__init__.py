"""Number formats: how scales cover a weight, how values become codes, and how codes are packed into bytes."""
