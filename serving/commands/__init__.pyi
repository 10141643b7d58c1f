from .bench import bench_script as bench_script
from .importing import Imported as Imported, import_command as import_command
from .launch import (
    has_stock_scheduler as has_stock_scheduler,
    launch_script as launch_script,
    script_name as script_name,
)
