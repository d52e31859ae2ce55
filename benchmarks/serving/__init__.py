"""What it costs to serve an agent."""
