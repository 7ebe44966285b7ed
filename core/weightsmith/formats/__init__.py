"""Number formats: what each is (`catalogue`, `scheme`), and their arithmetic (`rounding`, `packing`)."""
