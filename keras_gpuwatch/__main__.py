from keras_gpuwatch.commands.cli import main

raise SystemExit(main())
