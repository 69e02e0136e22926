"""The devices that a solve can run on."""
