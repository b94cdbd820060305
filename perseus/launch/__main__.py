from perseus.launch.cli import main

raise SystemExit(main())
