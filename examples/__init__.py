"""Programs that use jaxgemm."""
