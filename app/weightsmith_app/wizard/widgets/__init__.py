"""The widgets, dialogs and text charts that the screens are made of."""
