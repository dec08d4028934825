"""The engine. It takes a problem through four steps: locate, refine, draw and judge."""
