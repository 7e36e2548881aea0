"""Customer support: tools that change orders, a policy that they do not enforce, and a customer."""
