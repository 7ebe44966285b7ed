"""Models that guess tokens for another one to check: Medusa heads, and EAGLE-3 drafts."""
