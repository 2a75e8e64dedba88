// Whoever has a key may use the tools that leasegate.toml lists.
permit (principal, action, resource);
