# Your image: docker build -t headrace-app deploy/app
FROM headrace
# With dependencies of your own:
#   USER root
#   COPY requirements.txt .
#   RUN pip install --no-cache-dir -r requirements.txt
#   USER 10001:10001
COPY app.py .
ENV HEADRACE_APP=app:app
