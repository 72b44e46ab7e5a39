from int8doctor.cli import main

main(prog_name="int8doctor")
