"""The Textual wizard. `app` navigates, `state` holds the answers, and every number and refusal comes from the core."""
