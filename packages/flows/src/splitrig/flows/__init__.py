"""End-to-end flows for split LLM serving, and the splitrig command."""
