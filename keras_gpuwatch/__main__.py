from keras_gpuwatch.cli import main

raise SystemExit(main())
