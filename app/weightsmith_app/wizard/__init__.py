"""The Textual wizard: a file for each screen. Every number and every refusal comes from the core's plan."""
