"""Every use of Ray's private APIs. Each has a test that fails when Ray changes it."""
