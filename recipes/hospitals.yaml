# Four hospitals, each with its own file of the UCI heart-disease data. `train` and `deploy` both take this file.
model: {class_path: "recipes/hospitals_heart.py:LogisticRegression", init_args: {in_features: 13, num_classes: 2, lr: 0.01}}
data: {class_path: "recipes/hospitals_heart.py:Hospital", init_args: {batch_size: 4}}
sites:
  cleveland: {file: heart/processed.cleveland.data}
  hungary: {file: heart/processed.hungarian.data}
  switzerland: {file: heart/processed.switzerland.data}
  long-beach: {file: heart/processed.va.data}
method: fedavg
rounds: 15
local_steps: 100
