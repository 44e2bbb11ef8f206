# Trains Ymnist on YARN. From the folder above this one:
#
#   yarn-bootstrap pack
#   yarn-bootstrap data mnist hdfs:///user/$USER/mnist-sample
#   skein application submit yarn-app/ymnist.yaml
#
# For a job of your own, add its files under `files`, and name it and its flags in the master's script.
name: ymnist
queue: default
max_attempts: 2  # a second master resumes if the first is lost
acls: {enable: true}  # only you may see the application's pages, or kill it

master:
  resources: {memory: 1 GiB, vcores: 1}
  env: {JDK_JAVA_OPTIONS: --add-opens=java.base/java.util=ALL-UNNAMED}  # lets Skein link to the run's page
  files: &files
    environment: environment.tar.gz  # relative to this file; an hdfs:// URI saves the upload
    # my_job.py: ../my_job.py
  # `ymnist` may be my_job.py. Relative paths in its flags are in your HDFS home.
  script: |
    exec environment/bin/python -m yarn_bootstrap master ymnist -- \
      --data_dir mnist-sample \
      --ckp_dir ymnist-checkpoints

services:
  ps: &task
    instances: 1
    resources: {memory: 2 GiB, vcores: 1}
    files: *files
    allow_failures: true  # the master decides what is started again
    script: exec environment/bin/python -m yarn_bootstrap container
  worker:
    <<: *task
    instances: 2
  # A task that YARN kills for memory returns in the next larger service of its role.
  ps.large: &large
    <<: *task
    instances: 0
    resources: {memory: 4 GiB, vcores: 1}
  worker.large: *large
