from hwbed.explorer.job import Answer, Job


def answer(job: Job) -> Answer:
    raise NotImplementedError
