"""All reading and writing. Nothing here imports torch or another part of aptdet."""
