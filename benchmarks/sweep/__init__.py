"""Times each rule at the sizes where it starts and stops firing."""
