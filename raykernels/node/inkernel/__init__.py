"""The code that runs inside a user's kernel process. Nothing outside that process trusts what it says."""
