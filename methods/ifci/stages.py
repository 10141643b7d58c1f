"""The stages that set a graph's marks, as reports and drawings show them."""

STAGES = {"ifci": "I-FCI", "local": "local rules", "enumeration": "enumeration"}
STAGE_COLOURS = {"ifci": "#444444", "local": "#D55E00", "enumeration": "#0072B2"}
