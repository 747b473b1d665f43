"""The layout and the versions of what tiletune stores."""
