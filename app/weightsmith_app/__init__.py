"""The command line and the wizard: two ways into the core, with no conversion logic of their own."""
